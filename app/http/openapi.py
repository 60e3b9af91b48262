"""Adds to FastAPI's OpenAPI document what it cannot infer: keys, errors and schema names."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from fastapi.openapi.constants import REF_PREFIX, REF_TEMPLATE
from fastapi.routing import APIRoute
from pydantic.json_schema import models_json_schema

from app.http.problems import MEDIA_TYPE, Problem
from app.http.route_classes import RoleRouter

type Document = dict[str, Any]


def build_openapi_document(
    build_default_document: Callable[[], Document], routers: Sequence[RoleRouter]
) -> Document:
    document = _name_schemas_by_title(build_default_document())
    _describe_security(document, routers)
    _describe_errors(document)
    return document


def _name_schemas_by_title(document: Document) -> Document:
    """Publish each schema under its `title`, so that renaming its class changes no client."""
    text = json.dumps(document)
    public_names = {}
    for name, schema in document["components"]["schemas"].items():
        class_name = name.partition("-")[0]  # FastAPI may append -Input or -Output
        public_names[name] = name.replace(class_name, schema.get("title", class_name), 1)
        text = text.replace(f'"{REF_PREFIX}{name}"', f'"{REF_PREFIX}{public_names[name]}"')
    renamed: Document = json.loads(text)
    schemas = renamed["components"]["schemas"]
    renamed["components"]["schemas"] = {public_names[name]: schemas[name] for name in schemas}
    return renamed


def _describe_security(document: Document, routers: Sequence[RoleRouter]) -> None:
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for router in routers:
        for route in router.routes:
            if not (isinstance(route, APIRoute) and route.include_in_schema):
                continue
            for method in route.methods or ():
                operation = document["paths"][route.path_format][method.lower()]
                operation["security"] = [] if router.role == "public" else [{"key": []}]


def _describe_errors(document: Document) -> None:
    """Replace FastAPI's validation errors with the problem documents that the handlers return."""
    schemas = document["components"]["schemas"]
    _, problem_schemas = models_json_schema([(Problem, "serialization")], ref_template=REF_TEMPLATE)
    schemas.update(problem_schemas["$defs"])
    del schemas["HTTPValidationError"]
    del schemas["ValidationError"]
    error_response = {
        "description": "A problem document.",
        "content": {MEDIA_TYPE: {"schema": {"$ref": f"{REF_PREFIX}Problem"}}},
    }
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"] |= {"4XX": error_response, "503": error_response}
