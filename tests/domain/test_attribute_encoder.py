"""The encoding of attributes as vocabulary indices."""

import json

from domain.attribute_encoder import AttributeEncoder


def test_shared_values_are_encoded_regardless_of_spelling():
    rows = [
        {"Genre": ["Drama", "War"], "size": 7, "title": "A"},
        {"genre": "drama ", "size": "7.0"},
    ]
    encoder = AttributeEncoder.from_rows(rows)
    assert encoder.to_manifest() == {"traits": [("genre", "drama"), ("size", "7.0")], "cuts": {}}
    expected = [[1, 2], [1, 2], [2, 0], [0, 0]]
    assert encoder.encode_rows([*rows, {"size": 7.0}, {}]).tolist() == expected


def test_numbers_are_binned_into_deciles_and_postcodes_into_regions():
    rows = [{"price": index, "zip_code": f"{index % 2}{index:04}"} for index in range(100)]
    manifest = json.loads(json.dumps(AttributeEncoder.from_rows(rows).to_manifest()))
    encoder = AttributeEncoder.from_manifest(manifest)
    assert len(encoder) == 12
    low, below_range, above_range = encoder.encode_rows(
        [{"price": 9.5}, {"price": -3}, {"price": 1e6}]
    )
    assert low == below_range != above_range != 0
    assert encoder.encode_rows([{"Zip code": 19999}]).tolist() == [[2]]


def test_codes_that_resemble_numbers_stay_distinct():
    codes = ["12345678901234567", "12345678901234568", "1e999", "2e999"]
    encoder = AttributeEncoder.from_rows([{"code": code} for code in codes * 2])
    assert len(encoder) == len(codes)
