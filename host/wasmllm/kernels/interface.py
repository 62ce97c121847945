"""The constants and structures of kernels.h, which documents them."""

import ctypes
from ctypes import c_float, c_int32, c_size_t, c_void_p
from enum import IntEnum
from typing import Any

VERSION = 9
BLOCK = 32
BLOCK_BYTES = 40
PANEL = 16
PAGE = 16
PLANES = 4
SUPER_BLOCK = 8
MAX_HEAD_SIZE = 256
MAX_EXPERTS = 1024
CHOICE_BYTES = GROUP_BYTES = 12

NumberFormat = IntEnum("NumberFormat", "F32 F16 BF16 KEPT_PANELS", start=0)
Scaling = IntEnum(
    "Scaling", "HALF HALF_AND_MINIMUM STEP_AND_MINIMUM TWO_STEPS TWO_STEPS_AND_MINIMA", start=0
)
RowKey = IntEnum("RowKey", "TOKEN TOKEN_TYPE POSITION BATCH_INDEX ORDINAL", start=0)
Norm = IntEnum("Norm", "NONE RMS LAYER", start=0)
Activation = IntEnum("Activation", "IDENTITY SILU GELU GELU_TANH RELU TANH", start=0)


def _each(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class KeptPanel(ctypes.Structure):
    _fields_ = (
        *_each(c_size_t, "values steps factors plane_bytes"),
        *_each(c_int32, "bits scaling"),
    )


class Matrix(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "values steps scales"),
        *_each(c_int32, "rows blocks bits"),
        *_each(c_void_p, "kept remainder"),
    )


class Output(ctypes.Structure):
    _fields_ = (*_each(c_void_p, "floats blocks remainders balance"), *_each(c_int32, "width bits"))


class Cache(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "keys values"),
        *_each(c_int32, "pages page_bytes heads head_size bits"),
    )


class Gather(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "table output"),
        *_each(c_int32, "width format key accumulate"),
        ("scale", c_float),
        ("padding_token", c_int32),
    )


class Average(ctypes.Structure):
    _fields_ = (*_each(c_void_p, "input output"), ("width", c_int32))


class Normalize(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "input weight bias"),
        ("output", Output),
        *_each(c_int32, "norm size"),
        ("epsilon", c_float),
        ("accumulate", c_int32),
    )


class Multiply(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "input remainders"),
        ("matrix", Matrix),
        ("bias", c_void_p),
        ("output", Output),
        *_each(c_int32, "activation gated accumulate"),
    )


class LowRank(ctypes.Structure):
    _fields_ = (*_each(c_void_p, "down up bands"), ("rank", c_int32), ("scale", c_float))


class Angles(ctypes.Structure):
    _fields_ = (*_each(c_void_p, "frequencies output"), ("count", c_int32), ("scale", c_float))


class Remember(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "projections angles query_norm key_norm"),
        ("cache", Cache),
        *_each(c_int32, "width query_heads"),
        ("epsilon", c_float),
        ("rotated", c_int32),
    )


class Attend(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "projections output"),
        ("cache", Cache),
        *_each(c_int32, "width output_width query_heads causal window"),
        ("scale", c_float),
        ("reach", c_int32),
        ("biases", c_void_p),
    )


class Route(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "input router choices groups"),
        *_each(c_int32, "width format experts chosen among_chosen"),
    )


class Dispatch(ctypes.Structure):
    _fields_ = (*_each(c_void_p, "input choices outputs"), ("chosen", c_int32))


class Consult(ctypes.Structure):
    _fields_ = (*_each(c_void_p, "groups experts choices"), ("chosen", c_int32))


class Combine(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "input choices"),
        ("output", Output),
        *_each(c_int32, "width chosen accumulate"),
    )


OPERATION_KINDS = (
    *(Gather, Normalize, Multiply, Angles, Remember, Attend),
    *(Average, Route, Dispatch, Consult, Combine),
)


class Operation(ctypes.Structure):
    _fields_ = (("arguments", c_void_p), *_each(c_int32, "kind only_wanted"))


class Batch(ctypes.Structure):
    _fields_ = (
        *_each(c_void_p, "spans tokens token_types pages"),
        ("span_count", c_int32),
        ("adapters", c_void_p),
        ("short_length", c_int32),
    )
