"""The mapping of columns to fields, for each kind of file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from domain.attributes import normalise_attribute_name
from storage.errors import BadFileError, TableMismatchError

ImportKind = Literal["events", "items", "users"]

# The default column names, normalised, in order of preference.
_USER = "userid customerid visitorid clientid memberid accountid uid customernumber customerno "
_USER += "membernumber buyerid shopperid reviewerid custid householdkey householdid "
_USER += "customeruserid customeruser"
_ITEM = "itemid productid sku lineitemsku variantsku productsku itemsku stockcode productcode "
_ITEM += "itemcode movieid articleid bookid isbn asin iid variantid skuid itemnumber itemno"
_EMAIL = "customeremail email emailaddress billingemail emailbilling"
_PRODUCT = "productname itemname lineitemname producttitle itemdescription productdescription"
_WEIGHT = "weight strength eventstrength confidence count"
_EVENT_NAMES = {
    "user_id": f"{_USER} user customer {_EMAIL} username",
    "anonymous_id": "userpseudoid anonymousid",  # the fallback for an empty user_id
    "item_id": f"{_ITEM} item product {_PRODUCT}",
    "type": "eventtype type feedbacktype eventname interactiontype actiontype behaviortype action "
    "event",
    "timestamp": "timestamp eventtimestamp datetime createdat invoicedate orderdate eventdate "
    "eventtime purchasedate transactiondate orderedat purchasedat orderpurchasetimestamp "
    "datecreated occurredat ordertime purchasetime transactiontime saledate tdat "
    "unixreviewtime date time ts",
    "rating": "rating bookrating stars",
    "quantity": "quantity qty lineitemquantity itemquantity productquantity quantityordered "
    "qtyordered quantitypurchased",
    "price": "price unitprice lineitemprice itemprice productprice priceeach",
    "value": "plays playcount listens listencount viewcount clickcount value eventvalue",
    "session_id": "sessionid session usersession visitid",
    "order_id": "orderid ordernumber orderno invoiceno invoice invoicenumber invoiceid basketid "
    "transactionid ecommercetransactionid transactionno billno receiptid receiptno basket "
    "transaction",
    "event_id": "eventid",
    "request_id": "requestid",
    "position": "position",
    "status": "financialstatus orderstatus paymentstatus status",
    "cancelled_at": "cancelledat canceledat",
    # Attributes of the item.
    "name": f"{_PRODUCT} description title name",
    "category": "category productcategory itemcategory categoryname productcategoryname "
    "categorycode producttype department",
    "brand": "brand itembrand productbrand vendor",
}
# In item and user files, `id` is the primary key. It precedes `product` and `customer`, which
# may contain names.
_DEFAULT_NAMES: dict[ImportKind, dict[str, str]] = {
    "events": _EVENT_NAMES,
    "items": {
        "item_id": f"{_ITEM} id item product",
        "available": "available isavailable availability instock",
        "hidden": "ishidden hidden",
        "group_id": "groupid itemgroupid parentid parentsku handle",
    },
    "users": {"user_id": f"{_USER} id user customer {_EMAIL}"},
}
_REQUIRED_FIELDS: dict[ImportKind, list[tuple[str, ...]]] = {  # one field from each group
    "events": [("item_id",), ("user_id", "anonymous_id", "session_id", "order_id")],
    "items": [("item_id",)],
    "users": [("user_id",)],
}


def strip_type_suffix(name: str) -> str:
    """Return the column `name` in lower case, without the `:type` suffix that RecBole adds."""
    return re.sub(r":(token|float)(_seq)?$", "", name.strip().casefold())


def normalise_column_name(name: str) -> str:
    return normalise_attribute_name(strip_type_suffix(name))


@dataclass(frozen=True)
class FieldMapper:
    """Maps the fields of one kind of file to the columns of a header."""

    kind: ImportKind
    column_overrides: Mapping[str, str]  # a column name for a field, or "" to ignore the field

    def __post_init__(self) -> None:
        fields = _DEFAULT_NAMES[self.kind]
        for field in self.column_overrides.keys() - fields.keys():
            raise BadFileError(
                f"--map: there is no field {field!r}; the fields are {', '.join(fields)}"
            )

    def find_columns(self, header: Sequence[str]) -> dict[str, int]:
        """Return the index in `header` of each field that has a column."""
        names = [normalise_column_name(name) for name in header]
        used_names = {normalise_column_name(name) for name in self.column_overrides.values()}
        indices: dict[str, int] = {}
        for field, default_names in _DEFAULT_NAMES[self.kind].items():
            if field == "order_id" and "lineitemname" in names:  # Shopify's order id is `Name`
                default_names = f"name {default_names}"
            elif field == "order_id" and "session_id" not in indices:
                default_names = f"{default_names} order"  # in a session, it may be a click's index
            elif field == "value" and indices.keys().isdisjoint(("quantity", "price")):
                default_names = f"{default_names} {_WEIGHT}"  # in an order, these are the product's
            if (override := self.column_overrides.get(field)) is not None:
                candidates = [normalise_column_name(override)] if override else []
            else:
                candidates = [name for name in default_names.split() if name not in used_names]
            if matches := [name for name in candidates if name in names]:
                indices[field] = names.index(matches[0])
                used_names.add(matches[0])
        return indices

    def find_missing_fields(self, header: Sequence[str]) -> list[str]:
        """Return the required fields that have no column in `header`."""
        fields = self.find_columns(header).keys()
        return [group[0] for group in _REQUIRED_FIELDS[self.kind] if fields.isdisjoint(group)]

    def require_columns(self, file_name: str, header: Sequence[str]) -> dict[str, int]:
        """Return `find_columns(header)`, or raise if a column is missing or ambiguous."""
        indices = self.find_columns(header)
        summary = "its columns are " + ", ".join(repr(name[:40]) for name in header[:30])
        for field, name in self.column_overrides.items():
            if name and field not in indices:
                raise TableMismatchError(f"{file_name}: there is no column {name!r}; {summary}")
        for field in self.find_missing_fields(header):
            command = "" if self.kind == "events" else f"import --kind {self.kind} "
            raise TableMismatchError(
                f"{file_name}: found no {field} column; {summary}. "
                f"Name it with {command}--map {field}=COLUMN"
            )
        names = [normalise_column_name(name) for name in header]
        for index in indices.values():
            if names.count(names[index]) > 1:
                raise BadFileError(
                    f"{file_name}: two columns are named {header[index]!r}; rename one"
                )
        return indices
