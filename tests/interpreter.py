"""Spares Triton's interpreter the bookkeeping that changes no result, and that takes most of its time."""

import dataclasses

import numpy as np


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
    if hasattr(interpreter, "interpreter_semantic"):  # Triton 3.3 has no such object
        _remember_types(interpreter)
        _shortcut_promotion(interpreter)


def _remember_types(interpreter):
    """Every operation works out its result's shape and NumPy type afresh. Once for each type is enough."""
    tl, tensors, blocks, numpy_types = interpreter.tl, {}, {}, {}
    init_tensor, init_block, numpy_type = tl.tensor.__init__, tl.block_type.__init__, interpreter._get_np_dtype

    def cached_tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, handle, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle, type=type, dtype=type.scalar)

    def cached_block(self, element_ty, shape):
        if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in blocks:
            init_block(self, element_ty, shape)
            blocks[key] = dict(vars(self))
        vars(self).update(blocks[key], element_ty=element_ty)

    def cached_numpy_type(type):
        if type.name not in numpy_types:
            numpy_types[type.name] = numpy_type(type)
        return numpy_types[type.name]

    tl.tensor.__init__, tl.block_type.__init__ = cached_tensor, cached_block
    interpreter._get_np_dtype = cached_numpy_type


def _shortcut_promotion(interpreter):
    """Operands of one type need no promotion, and a scalar only needs repeating. Triton handles all other pairs."""
    tl, semantic = interpreter.tl, interpreter.interpreter_semantic
    promote, numpy_types = (
        semantic.binary_op_type_checking_impl,
        {"fp32": np.float32, "int32": np.int32, "int64": np.int64},
    )

    def like(value, tensor):
        """Return `value` with the tensor's type and shape, or None if that takes more than repeating it."""
        if type(tensor) is not tl.tensor or (dtype := numpy_types.get(tensor.dtype.name)) is None:
            return None
        if type(value) is tl.tensor:
            if value.dtype.name != tensor.dtype.name:
                return None
            if value.type.is_block():
                return value if value.type.name == tensor.type.name else None
            value = value.handle.data
        elif not (type(value) is int or (type(value) is float and dtype is np.float32)) or not abs(value) < 2**31:
            return None
        data = np.full(tensor.handle.data.shape, value, dtype)
        return tl.tensor(interpreter.TensorHandle(data, tensor.dtype), tensor.type)

    def promote_quickly(left, right, *rest, **options):
        if (matched := like(right, left)) is not None:
            return left, matched
        if (matched := like(left, right)) is not None:
            return matched, right
        return promote(left, right, *rest, **options)

    semantic.binary_op_type_checking_impl = promote_quickly
