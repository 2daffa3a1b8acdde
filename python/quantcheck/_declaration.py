"""The keywords that describe a kernel, and the qc_contract that they make."""

import dataclasses
import difflib
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from . import _abi as abi
from ._arrays import DTYPE_NAMES, dtype_name
from ._catalog import (
    Operation,
    default_product,
    find_operation,
    format_info,
    format_names,
    format_widths,
)
from ._keywords import flag, optional_count, optional_word, require_function, whole_number

FLOATS = {"f32": abi.QC_F32, "f16": abi.QC_F16, "bf16": abi.QC_BF16}
SCALE_TYPES = FLOATS | {"e8m0": abi.QC_E8M0, "e4m3": abi.QC_E4M3}
X_QUANTIZER = "quantize_activations"
WORDS = ("zero_rule", "scale_rule", "quant_type", "activations", "quantizes", "ties", "experts")
FLAGS = ("batch_invariant", "f32_scales", "may_skip", "approximate", "unrouted_slots")
COUNTS = ("scale_spread", "sum_bits", "sum_span", "expert_alignment")
# The formats' own parameters stand for group_sizes too.
GROUP_KEYWORDS = ("group_sizes", "block_k", "block_size")
LARGEST_INT = 2**31 - 1
SCALES = {"scales", "scale", "bias"}
TOLERANCES = ("tolerance", "atol", "rtol", "tol")


def _float_code(keyword: str, value: object, choices: dict[str, int] = FLOATS) -> int:
    for name, code in choices.items():
        if dtype_name(value) in (name, DTYPE_NAMES[code]):
            return code
    *others, last = (f'"{name}"' for name in choices)
    raise ValueError(f"{keyword} takes {', '.join(others)} or {last}, not {value!r}")


def _several(keyword: str, value: Any) -> list[Any]:
    if value == []:
        raise ValueError(f"{keyword} is empty, so nothing would be tried; None means all")
    return [] if value is None else value if isinstance(value, list) else [value]


def _sizes(keyword: str, value: Any, most: int) -> tuple[int, ...]:
    sizes = tuple(whole_number(keyword, v, -1, LARGEST_INT) for v in _several(keyword, value))
    if 0 in sizes or len(sizes) > most:
        raise ValueError(
            f"{keyword} takes up to {most} sizes, each positive or -1, "
            f"not {sizes}; `supports` can express any rule"
        )
    return sizes


def _scale_range(value: Any) -> tuple[int, ...]:
    if value is None:
        return ()
    if not isinstance(value, list) or len(value) != 2 or value[0] == value[1]:
        raise ValueError(f"scale_range takes two exponents, such as (-24, 15), not {value!r}")
    return tuple(whole_number("scale_range", end, -LARGEST_INT, LARGEST_INT) for end in value)


def _divisor(value: Any) -> float:
    if value is not None and not (isinstance(value, numbers.Real) and float(value) > 0):
        raise ValueError(f"divisor takes a positive number, such as 127.5, not {value!r}")
    return float(value or 0)


def _choice(keyword: str, value: object) -> int:
    if value not in (None, True, False):
        raise TypeError(f"{keyword} takes True (always), False (never) or None, not {value!r}")
    return abi.QC_EITHER if value is None else abi.QC_ALWAYS if value else abi.QC_NEVER


def _mask(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


@dataclasses.dataclass
class Declaration:
    """Each field is a keyword of verify. KernelKeywords has the types that a caller may give."""

    kernel: Callable[..., Any]
    format: Any
    op: str | None = None
    arrays: str = "torch"
    device: Any = "cpu"
    bits: Any = None
    dtype: Any = None
    scale_dtype: Any = None
    accumulate: Any = "f32"
    deterministic: bool = True
    alignment: int = 16
    strided: bool = False
    zero_rule: str | None = None
    scale_rule: str | None = None
    group_sizes: Any = None
    symmetric: bool | None = None
    act_order: bool | None = None
    bias: bool | None = None
    prepare: Callable[..., Any] | None = None
    supports: Callable[..., Any] | None = None
    out: bool = False
    batch_invariant: bool = False
    quant_type: str | None = None
    block_n: Any = None
    block_k: Any = None
    block_size: Any = None
    scale_range: Any = None
    scale_spread: int | None = None
    f32_scales: bool = False
    activations: str | None = None
    quantizes: str | None = None
    divisor: float | None = None
    ties: str | None = None
    x_scale_dtype: Any = None
    may_skip: bool = False
    approximate: bool = False
    sum_bits: int | None = None
    sum_span: int | None = None
    experts: str | None = None
    expert_alignment: int | None = None
    unrouted_slots: bool = False

    def __post_init__(self) -> None:
        if self.op == X_QUANTIZER and (self.format is None or format_info(self.format).groupwise):
            self.format = "dense"  # no weight is involved, whatever it will later be multiplied by
        if self.format is None:
            raise TypeError(f"format takes a string, one of {', '.join(format_names())}")
        for keyword in ("bits", "dtype", "block_n", "scale_range", *GROUP_KEYWORDS):
            value = getattr(self, keyword)
            if isinstance(value, Iterable) and not isinstance(value, str):
                setattr(self, keyword, list(value))
        for keyword in ("deterministic", "strided", "out", *FLAGS):
            flag(keyword, getattr(self, keyword))
        self._check_functions()
        if self.device_kind not in ("cpu", "cuda"):
            raise ValueError(f'device must be "cpu" or "cuda", not {self.device!r}')
        if self.arrays == "numpy" and self.device_kind != "cpu":
            raise ValueError('numpy arrays live on the CPU; use arrays="torch" for a GPU')

    def _check_functions(self) -> None:
        arguments = ("x", "layer", "out") if self.out else ("x", "layer")
        advice = ". `layer` is a dict of the other inputs, and out=True adds the output to fill"
        require_function("kernel", self.kernel, *arguments, advice=advice)
        if self.prepare is not None:
            require_function("prepare", self.prepare, "layer")
        if self.supports is not None and not callable(self.supports):
            raise TypeError(f"supports must be a function, supports(case), not {self.supports!r}")

    @property
    def device_kind(self) -> str:
        return str(self.device).partition(":")[0]

    def _array_dtype(self, keyword: str, value: object) -> int:
        code = _float_code(keyword, value)
        if self.arrays == "numpy" and code == abi.QC_BF16:
            raise ValueError('numpy has no bf16; use arrays="torch"')
        return code

    def _dtypes(self) -> list[int]:
        return [self._array_dtype("dtype", value) for value in _several("dtype", self.dtype)]

    def operation(self) -> Operation:
        linear = bool(self.bias) or any(code != abi.QC_F32 for code in self._dtypes())
        usual = default_product(self.format, linear)
        return find_operation(self.format, self.op or ("gemm_experts" if self.experts else usual))

    def _widths(self) -> list[int]:
        widths = [whole_number("bits", bits, 1, 8) for bits in _several("bits", self.bits)]
        if not set(widths) <= set(known := format_widths(self.format)):
            raise ValueError(f"{self.format} has bits {known}, not {self.bits!r}")
        return widths

    def _blocks(self) -> tuple[Any, str, Any]:
        """The heights of blocks, and their lengths with the keyword that gave them."""
        given = [keyword for keyword in GROUP_KEYWORDS if getattr(self, keyword) is not None]
        if len(given) > 1:
            raise TypeError(f"{given[0]} and {given[1]} are two names of one fact; give only one")
        keyword = given[0] if given else GROUP_KEYWORDS[0]
        if keyword != "block_size" or "block_n" not in self.operation().parameters:
            return self.block_n, keyword, getattr(self, keyword)
        shape = _several(keyword, self.block_size)
        if len(shape) != 2 or self.block_n is not None:
            raise ValueError(
                f"the blocks of {self.format} have two sides; give block_n and block_k, or "
                "block_size=(block_n, block_k)"
            )
        return shape[0], keyword, shape[1]

    def _refuse_idle_keywords(self, scale_dtype: int) -> None:
        """A pass would be taken to cover what was never tried. To deny what the operation lacks
        anyway, as act_order=False does for sym4, is true and so is allowed."""
        operation = self.operation()
        names = {*operation.parameters, *operation.inputs, *operation.outputs}
        info = format_info(self.format)
        always_symmetric = info.groupwise and not info.has_zero_points and self.symmetric is True
        tensors = [n for n in (*operation.inputs, *operation.outputs) if not n.startswith("x_")]
        has_zeros = any("zero" in name for name in tensors)
        is_layer_operation = operation.is_sum or operation.name in ("quantize", "dequantize")
        has_groups = "group_size" in names or (info.groupwise and is_layer_operation)
        takes_scale_dtype = names & SCALES and scale_dtype == (info.scale_dtype or scale_dtype)
        idle = {
            "zero_rule": self.zero_rule is not None and "zero_rule" not in names,
            "scale_rule": self.scale_rule is not None and "scale_rule" not in names,
            **{k: getattr(self, k) is not None and not has_groups for k in GROUP_KEYWORDS},
            "scale_dtype": self.scale_dtype is not None and not takes_scale_dtype,
            "symmetric": self.symmetric is not None and not (has_zeros or always_symmetric),
            "act_order": bool(self.act_order) and "g_idx" not in names,
            "bias": bool(self.bias) and "bias" not in names,
        }
        for keyword in filter(idle.get, idle):
            raise ValueError(
                f"{keyword}={getattr(self, keyword)!r} does not apply to {operation}; leave it out"
            )

    def contract(self) -> abi.qc_contract:
        alignment = whole_number("alignment", self.alignment, 1, 256)
        if alignment & (alignment - 1):
            raise ValueError(f"alignment must be a power of two, not {alignment}")
        lacks_bf16 = self.arrays == "numpy" and not format_info(self.format).usually_f32
        usual_dtypes = [abi.QC_F32, abi.QC_F16] if lacks_bf16 else []
        scales, x_scales = self.scale_dtype, self.x_scale_dtype
        heights, group_keyword, lengths = self._blocks()
        contract = abi.qc_contract(
            bits=_mask(self._widths()),
            dtypes=_mask(self._dtypes() or usual_dtypes),
            scale_dtype=0 if scales is None else self._array_dtype("scale_dtype", scales),
            accumulate=_float_code("accumulate", self.accumulate),
            alignment=alignment,
            group_sizes=_sizes(group_keyword, lengths, abi.QC_MAX_GROUP_SIZES),
            block_n=_sizes("block_n", heights, abi.QC_MAX_BLOCK_HEIGHTS),
            scale_range=_scale_range(self.scale_range),
            divisor=_divisor(self.divisor),
            x_scale_dtype=_float_code("x_scale_dtype", x_scales, SCALE_TYPES) if x_scales else 0,
            symmetric=_choice("symmetric", self.symmetric),
            act_order=_choice("act_order", self.act_order),
            bias=_choice("bias", self.bias),
            nondeterministic=not self.deterministic,
            strided=self.strided,
            views=self.strided,
            unpacked_codes=True,
            **{keyword: optional_word(keyword, getattr(self, keyword)) for keyword in WORDS},
            **{keyword: getattr(self, keyword) for keyword in FLAGS},
            **{keyword: optional_count(keyword, getattr(self, keyword)) for keyword in COUNTS},
        )
        self._refuse_idle_keywords(contract.scale_dtype)
        return contract

    def replay_prefix(self, **more: object) -> bytes:
        """A call of verify, up to the case's name."""
        fields = [f for f in dataclasses.fields(self)[1:] if f.name != "supports"]
        given = {f.name: v for f in fields if str(v := getattr(self, f.name)) != str(f.default)}
        given |= {keyword: value for keyword, value in more.items() if value}
        keywords = "".join(
            f"{keyword}={_source(value, keyword)}, " for keyword, value in given.items()
        )
        return f"quantcheck.verify({_source(self.kernel, 'kernel')}, {keywords}case='".encode()


def _source(value: object, keyword: str) -> str:
    """Text that gives the value again. A function with no name stands as its keyword."""
    if isinstance(value, list):
        return f"[{', '.join(_source(item, keyword) for item in value)}]"
    if callable(value) and not isinstance(value, type):
        name = str(getattr(value, "__name__", ""))
        return name if name.isidentifier() else keyword
    if isinstance(value, numbers.Real):
        return str(value)
    return repr(str(value) if isinstance(value, str) else dtype_name(value))


def declare(caller: Callable[..., Any], kernel: Any, keywords: dict[str, Any]) -> Declaration:
    """Like Declaration(kernel, **keywords), with advice on a keyword that `caller` lacks."""
    known = [field.name for field in dataclasses.fields(Declaration)[1:]]
    for keyword in keywords:
        if keyword in known:
            continue
        every = [*known, *(caller.__kwdefaults__ or {})]
        close = difflib.get_close_matches(keyword, every, n=1)
        advice = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(every)}"
        if keyword in TOLERANCES:
            advice = (
                "there is no tolerance. If the kernel sums in 16 bits, declare accumulate=; if it "
                "quantizes x, activations="
            )
        raise TypeError(f"{caller.__name__}() has no keyword {keyword!r}; {advice}")
    return Declaration(kernel, **keywords)
