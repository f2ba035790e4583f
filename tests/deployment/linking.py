"""Exported models, linked by the C compiler."""

import ctypes
import re
import subprocess

import torch

OK, BAD_INDEX, NO_MEMORY, BAD_ARGUMENT, WRONG_PROCESSOR = range(5)


class Linked:
    """Calls the function by the names in its header, which is also compiled as strict C."""

    def __init__(self, files):
        source, library = files.header.with_suffix(".c"), files.header.with_suffix(".so")
        source.write_text(f'#include "{files.header.name}"\n' * 2)
        strict = ["-std=c99", "-pedantic", "-Wall", "-Werror", "-shared", "-fPIC"]
        subprocess.run(["cc", *strict, source, files.object, "-lm", "-o", library], check=True)
        self.function = ctypes.CDLL(library)[f"{files.object.stem}_run"]
        self.names = re.findall(r"^    (?:const )?(?:int64_t|float|double) \*?(\w+)", files.header.read_text(), re.M)

    def __call__(self, **named):
        assert named.keys() == set(self.names)
        words = [x.data_ptr() if torch.is_tensor(x) else x or 0 for x in map(named.get, self.names)]
        return self.function(*map(ctypes.c_int64, words))
