"""Makes Triton's interpreter several times quicker, without changing what it computes.

It patches all of `triton.language` anew for each call of a device function, and checks each integer operation
for an overflow that it only reports when debugging.
"""

import os
from dataclasses import replace
from functools import cache


def pytest_sessionstart():
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    builder, launch, patched = interpreter.interpreter_builder, interpreter.GridExecutor.__call__, set()
    builder.options = replace(builder.options, sanitize_overflow=False)

    def launch_afresh(self, *args, **options):
        patched.clear()
        return launch(self, *args, **options)

    def call(self, *args, **options):
        if self.fn.__module__ not in patched:
            patched.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **options)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter.InterpretedFunction.__call__ = call
    by_type = interpreter._get_np_dtype
    by_name = cache(lambda name: by_type(interpreter.tl.dtype(name)))
    interpreter._get_np_dtype = lambda x: by_type(x.scalar) if x.scalar.is_ptr() else by_name(x.scalar.name)
