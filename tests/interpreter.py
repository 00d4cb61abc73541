"""Spares Triton's interpreter two kinds of work that change no result, and take two fifths of its time."""

import dataclasses


def hasten():
    from triton.runtime import interpreter

    # It tests each integer operation for overflow, then drops the answer, as it is not in debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language anew for each call of a helper. Once for each module in a launch is enough.
    run, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def run_afresh(*arguments, **options):
        patched.clear()
        return run(*arguments, **options)

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        scope = patch(function)
        # Triton 3.6 takes `int()` of an array for a loop's bound, which NumPy 2.4 refuses.
        interpreter.tl.tensor.__index__ = lambda self: self.handle.data.item()
        return scope

    interpreter.GridExecutor.__call__, interpreter._patch_lang = run_afresh, patch_once
