"""Removes work from Triton's interpreter that has no effect on any result.

A test's child process runs this file's text too, so it imports nothing of the tests.
"""

import dataclasses

from triton.runtime import interpreter


def speed_up_interpreter():
    _skip_unused_overflow_checks()
    _patch_language_once_per_launch()


def _skip_unused_overflow_checks():
    """Triton repeats each integer sum and product in 64 bits, for an assertion that only its debug mode makes."""
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_per_launch():
    """Triton searches all of `triton.language` for builtins to replace, at every call of a device function.

    What it replaces depends only on the function's module, and stays in place until the launch ends.
    """
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def launch_afresh(executor, *args, **kwargs):
        patched_modules.clear()
        return launch(executor, *args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
