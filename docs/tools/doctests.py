"""A Griffe extension that shows the docstrings' examples as code in the API reference."""

import re
from typing import Any

import griffe


class FenceDoctests(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            example = re.compile(r"^>>> .*?(?=\n\n|\Z)", re.M | re.S)
            text = re.sub(r" *# doctest: .*", "", obj.docstring.value)
            obj.docstring.value = example.sub(r"```pycon\n\g<0>\n```", text)
