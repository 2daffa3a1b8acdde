"""The keywords that describe a kernel, and the qc_contract that they make."""

import dataclasses
import difflib
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from . import _abi as abi
from ._arrays import DTYPE_NAMES, dtype_name
from ._catalog import Operation, default_product, find_operation, format_info, format_widths
from ._keywords import flag, optional_word, require_function, whole_number

FLOATS = {"f32": abi.QC_F32, "f16": abi.QC_F16, "bf16": abi.QC_BF16}
SCALES = {"scales", "scale", "bias"}
TOLERANCES = ("tolerance", "atol", "rtol", "tol")


def _float_code(keyword: str, value: object) -> int:
    for name, code in FLOATS.items():
        if dtype_name(value) in (name, DTYPE_NAMES[code]):
            return code
    raise ValueError(f'{keyword} takes "f32", "f16" or "bf16", not {value!r}')


def _several(keyword: str, value: Any) -> list[Any]:
    if value == []:
        raise ValueError(f"{keyword} is empty, so nothing would be tried; None means all")
    return [] if value is None else value if isinstance(value, list) else [value]


def _choice(keyword: str, value: object) -> int:
    if value not in (None, True, False):
        raise TypeError(f"{keyword} takes True (always), False (never) or None, not {value!r}")
    return abi.QC_EITHER if value is None else abi.QC_ALWAYS if value else abi.QC_NEVER


def _mask(positions: Iterable[int]) -> int:
    return sum(1 << position for position in set(positions))


@dataclasses.dataclass
class Declaration:
    """docs/python.md describes each field, as a keyword of verify."""

    kernel: Callable[..., Any]
    format: str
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

    def __post_init__(self) -> None:
        for keyword in ("bits", "dtype", "group_sizes"):
            value = getattr(self, keyword)
            if isinstance(value, Iterable) and not isinstance(value, str):
                setattr(self, keyword, list(value))
        for keyword in ("deterministic", "strided", "out", "batch_invariant"):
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
        return find_operation(self.format, self.op or default_product(self.format, linear))

    def _widths(self) -> list[int]:
        widths = [whole_number("bits", bits, 1, 8) for bits in _several("bits", self.bits)]
        if not set(widths) <= set(known := format_widths(self.format)):
            raise ValueError(f"{self.format} has bits {known}, not {self.bits!r}")
        return widths

    def _group_sizes(self) -> tuple[int, ...]:
        values = _several("group_sizes", self.group_sizes)
        sizes = tuple(whole_number("group_sizes", value, -1, 2**31) for value in values)
        if 0 in sizes or len(sizes) > abi.QC_MAX_GROUP_SIZES:
            raise ValueError(
                f"group_sizes takes up to {abi.QC_MAX_GROUP_SIZES} sizes, each positive or -1, "
                f"not {sizes}; `supports` can express any rule"
            )
        return sizes

    def _refuse_idle_keywords(self, scale_dtype: int) -> None:
        """A pass would be taken to cover what was never tried. To deny what the operation lacks
        anyway, as act_order=False does for sym4, is true and so is allowed."""
        operation = self.operation()
        names = {*operation.parameters, *operation.inputs, *operation.outputs}
        info = format_info(self.format)
        always_symmetric = info.groupwise and not info.has_zero_points and self.symmetric is True
        has_zeros = any("zero" in name for name in (*operation.inputs, *operation.outputs))
        takes_scale_dtype = names & SCALES and scale_dtype == (info.scale_dtype or scale_dtype)
        idle = {
            "zero_rule": self.zero_rule is not None and "zero_rule" not in names,
            "scale_rule": self.scale_rule is not None and "scale_rule" not in names,
            "group_sizes": self.group_sizes is not None and "group_size" not in names,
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
        usual_dtypes = [abi.QC_F32, abi.QC_F16] if self.arrays == "numpy" else []
        scales = self.scale_dtype
        contract = abi.qc_contract(
            bits=_mask(self._widths()),
            dtypes=_mask(self._dtypes() or usual_dtypes),
            scale_dtype=0 if scales is None else self._array_dtype("scale_dtype", scales),
            accumulate=_float_code("accumulate", self.accumulate),
            alignment=alignment,
            zero_rule=optional_word("zero_rule", self.zero_rule),
            scale_rule=optional_word("scale_rule", self.scale_rule),
            group_sizes=self._group_sizes(),
            symmetric=_choice("symmetric", self.symmetric),
            act_order=_choice("act_order", self.act_order),
            bias=_choice("bias", self.bias),
            nondeterministic=not self.deterministic,
            strided=self.strided,
            views=self.strided,
            batch_invariant=self.batch_invariant,
            unpacked_codes=True,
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
            advice = "there is no tolerance. If the kernel sums in 16 bits, declare accumulate="
        raise TypeError(f"{caller.__name__}() has no keyword {keyword!r}; {advice}")
    return Declaration(kernel, **keywords)
