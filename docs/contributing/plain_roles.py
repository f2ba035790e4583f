"""Drops the roles, such as ``:class:``, that docstrings write before a name, while the API reference is built."""

import re

import griffe


class PlainRoles(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: object) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r":(class|func|meth|mod|data|attr):(?=`)", "", obj.docstring.value)
