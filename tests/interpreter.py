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
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = run_afresh, patch_once
