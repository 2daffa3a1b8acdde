"""The C headers' types, for ctypes. A class is named as its struct, so a test can compare them."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)

QC_ABI_VERSION = 2
QC_MAX_RANK, QC_MAX_PARAMS, QC_MAX_INPUTS, QC_MAX_OUTPUTS, QC_MAX_GROUP_SIZES = 8, 8, 16, 6, 8
QC_MAX_BLOCK_HEIGHTS = 4
QC_OK, QC_ERROR_SHAPE, QC_ERROR_DTYPE, QC_ERROR_VALUE, QC_ERROR_STATE = 0, 1, 2, 3, 4
QC_ERROR_MEMORY, QC_ERROR_UNSUPPORTED, QC_ERROR_UNAVAILABLE = 5, 8, 9
QC_ERROR_DEVICE, QC_ERROR_CANCELLED = 10, 11
QC_NONE, QC_F64, QC_F32, QC_F16, QC_BF16, QC_I8, QC_U8, QC_I32, QC_I64 = range(9)
QC_E4M3, QC_E8M0 = 9, 10
QC_PARAM_INT, QC_PARAM_BOOL, QC_PARAM_REAL, QC_PARAM_TEXT = range(4)
QC_EITHER, QC_NEVER, QC_ALWAYS = range(3)
QC_APART, QC_CHAINED, QC_EAGER = range(3)
QC_OP_SUM = 2
QC_ARG_OPTIONAL, QC_ARG_WEIGHT, QC_ARG_SCRATCH = 1, 2, 4
QC_REPORT_TEXT, QC_REPORT_COLOUR, QC_REPORT_JSON, QC_REPORT_JUNIT = range(4)


class qc_error(Structure):
    _fields_ = [("message", c_char * 1024)]


class qc_tensor(Structure):
    _fields_ = [
        ("data", c_void_p),
        ("dtype", c_int),
        ("rank", c_int32),
        ("shape", c_int64 * QC_MAX_RANK),
        ("row_stride", c_int64),
        ("strides", c_int64 * QC_MAX_RANK),
    ]


class qc_argument(Structure):
    _fields_ = [("name", c_char_p), ("tensor", qc_tensor)]


class qc_param(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("kind", c_int),
        ("integer", c_int64),
        ("real", c_double),
        ("text", c_char_p),
    ]


Error = POINTER(qc_error)
Work = CFUNCTYPE(c_int, c_void_p, Error)
Handle = POINTER(c_void_p)


class qc_device(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("model", c_char_p),
        ("is_host", c_bool),
        ("cache_bytes", c_size_t),
        ("context", c_void_p),
        ("allocate", CFUNCTYPE(c_int, c_void_p, c_size_t, Handle, Error)),
        ("release", CFUNCTYPE(None, c_void_p, c_void_p)),
        ("copy", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, Error)),
        ("fill", CFUNCTYPE(c_int, c_void_p, c_void_p, c_uint8, c_size_t, c_void_p, Error)),
        ("synchronize", CFUNCTYPE(c_int, c_void_p, c_void_p, Error)),
        ("time", CFUNCTYPE(c_int, c_void_p, c_void_p, Work, c_void_p, POINTER(c_double), Error)),
        ("create_stream", CFUNCTYPE(c_int, c_void_p, Handle, Error)),
        ("destroy_stream", CFUNCTYPE(None, c_void_p, c_void_p)),
        ("delay", CFUNCTYPE(c_int, c_void_p, c_void_p, c_double, Error)),
        ("capture", CFUNCTYPE(c_int, c_void_p, c_void_p, Work, c_void_p, Handle, Error)),
        ("replay", CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p, Error)),
        ("destroy_graph", CFUNCTYPE(None, c_void_p, c_void_p)),
        ("used_bytes", c_void_p),
    ]


class qc_call(Structure):
    _fields_ = [
        ("format", c_char_p),
        ("op", c_char_p),
        ("params", qc_param * QC_MAX_PARAMS),
        ("inputs", qc_argument * QC_MAX_INPUTS),
        ("outputs", qc_argument * QC_MAX_OUTPUTS),
        ("m", c_int64),
        ("n", c_int64),
        ("k", c_int64),
        ("group_size", c_int64),
        ("bits", c_int32),
        ("dtype", c_int),
        ("device", c_void_p),
        ("stream", c_void_p),
        ("threads", c_int32),
        ("workspace", c_void_p),
        ("refused", c_void_p),
        ("context", c_void_p),
        ("state", c_void_p),
        ("experts", c_int64),
        ("reserved", c_uint64 * 15),
    ]


class qc_contract(Structure):
    _fields_ = [
        ("bits", c_uint32),
        ("dtypes", c_uint32),
        ("scale_dtype", c_int),
        ("accumulate", c_int),
        ("alignment", c_uint32),
        ("zero_rule", c_char_p),
        ("scale_rule", c_char_p),
        ("group_sizes", c_int64 * QC_MAX_GROUP_SIZES),
        ("symmetric", c_int),
        ("act_order", c_int),
        ("bias", c_int),
        ("nondeterministic", c_bool),
        ("strided", c_bool),
        ("zeroed_workspace", c_bool),
        ("unpacked_codes", c_bool),
        ("owns_weights", c_bool),
        ("complete", c_bool),
        ("views", c_bool),
        ("batch_invariant", c_bool),
        ("quant_type", c_char_p),
        ("block_n", c_int32 * QC_MAX_BLOCK_HEIGHTS),
        ("scale_range", c_int32 * 2),
        ("scale_spread", c_int32),
        ("f32_scales", c_bool),
        ("may_skip", c_bool),
        ("approximate", c_bool),
        ("activations", c_char_p),
        ("quantizes", c_char_p),
        ("ties", c_char_p),
        ("divisor", c_float),
        ("x_scale_dtype", c_int),
        ("sum_bits", c_int32),
        ("sum_span", c_int32),
        ("experts", c_char_p),
        ("expert_alignment", c_int32),
        ("unrouted_slots", c_bool),
        ("reserved", c_uint64 * 12),
    ]


Call = POINTER(qc_call)


class qc_kernel(Structure):
    _fields_ = [
        ("format", c_char_p),
        ("op", c_char_p),
        ("contract", qc_contract),
        ("supports", CFUNCTYPE(c_bool, Call)),
        ("prepare", CFUNCTYPE(c_int, Call, Handle, Error)),
        ("workspace_bytes", c_void_p),
        ("run", CFUNCTYPE(c_int, Call, Error)),
        ("release", CFUNCTYPE(None, c_void_p)),
        ("path", c_void_p),
        ("context", c_void_p),
        ("reserved", c_uint64 * 8),
    ]


class qc_backend(Structure):
    _fields_ = [
        ("abi_version", c_uint32),
        ("name", c_char_p),
        ("device", c_char_p),
        ("kernels", POINTER(qc_kernel)),
        ("kernel_count", c_size_t),
    ]


Backend = POINTER(qc_backend)
Device = POINTER(qc_device)


class qc_argument_info(Structure):
    _fields_ = [("name", c_char_p), ("flags", c_uint32)]


class qc_param_info(Structure):
    _fields_ = [("value", qc_param), ("required", c_bool)]


class qc_op_info(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("kind", c_int),
        ("params", qc_param_info * QC_MAX_PARAMS),
        ("inputs", qc_argument_info * QC_MAX_INPUTS),
        ("outputs", qc_argument_info * QC_MAX_OUTPUTS),
    ]


class qc_format_info(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("family", c_char_p),
        ("zero_rule", c_char_p),
        ("bits", c_uint32),
        ("scale_dtype", c_int),
        ("groupwise", c_bool),
        ("has_zero_points", c_bool),
        ("usually_f32", c_bool),
    ]


class qc_route(Structure):
    _fields_ = [("backend", c_char_p), ("path", c_char_p)]


class qc_progress(Structure):
    _fields_ = [
        ("report", CFUNCTYPE(c_bool, c_void_p, c_int64, c_int64, c_char_p)),
        ("context", c_void_p),
    ]


class qc_tally(Structure):
    _fields_ = [("passed", c_int64), ("failed", c_int64), ("skipped", c_int64)]


class qc_shape(Structure):
    _fields_ = [("m", c_int64), ("n", c_int64), ("k", c_int64)]


class qc_verify_options(Structure):
    _fields_ = [
        ("backend", Backend),
        ("plugin", c_char_p),
        ("backend_name", c_char_p),
        ("device", Device),
        ("worker_command", POINTER(c_char_p)),
        ("timeout_seconds", c_double),
        ("format", c_char_p),
        ("op", c_char_p),
        ("bits", c_int32),
        ("dtype", c_int),
        ("group_size", c_int64),
        ("act_order", c_int),
        ("checkpoint", c_char_p),
        ("shapes", POINTER(qc_shape)),
        ("shape_count", c_size_t),
        ("seed", c_uint64),
        ("only_case", c_char_p),
        ("thorough", c_bool),
        ("brief", c_bool),
        ("fail_fast", c_bool),
        ("threads", c_int32),
        ("try_strided", c_bool),
        ("replay_prefix", c_char_p),
        ("replay_suffix", c_char_p),
        ("save_case", c_char_p),
        ("progress", qc_progress),
        ("checkpoint_format", c_char_p),
        ("quick", c_bool),
        ("part", c_uint32),
        ("part_count", c_uint32),
        ("requirements", POINTER(c_char_p)),
        ("activations", c_char_p),
        ("python_keywords", c_bool),
        ("expert_count", c_int32),
        ("top_k", c_int32),
    ]


class qc_vectors_options(Structure):
    _fields_ = [
        ("paths", POINTER(c_char_p)),
        ("path_count", c_size_t),
        ("backend", Backend),
        ("plugin", c_char_p),
        ("backend_name", c_char_p),
        ("device", Device),
        ("timeout_seconds", c_double),
        ("format", c_char_p),
        ("op", c_char_p),
        ("progress", qc_progress),
    ]


class qc_bench_options(Structure):
    _fields_ = [
        ("backend", Backend),
        ("plugin", c_char_p),
        ("backend_name", c_char_p),
        ("device", Device),
        ("baseline", Backend),
        ("format", c_char_p),
        ("op", c_char_p),
        ("bits", c_int32),
        ("group_size", c_int64),
        ("dtype", c_int),
        ("act_order", c_bool),
        ("shapes", POINTER(qc_shape)),
        ("shape_count", c_size_t),
        ("threads", c_int32),
        ("seconds", c_double),
        ("seed", c_uint64),
        ("own_outputs", c_bool),
        ("replay_prefix", c_char_p),
        ("replay_suffix", c_char_p),
        ("progress", qc_progress),
        ("store_outputs", CFUNCTYPE(c_int, Call, Error)),
        ("timeout_seconds", c_double),
        ("requirements", POINTER(c_char_p)),
        ("spacing", c_int),
        ("activations", c_char_p),
        ("python_keywords", c_bool),
        ("expert_count", c_int32),
        ("top_k", c_int32),
    ]


class qc_stored_layer(Structure):
    _fields_ = [
        ("name", c_char_p),
        ("format", c_char_p),
        ("variant", c_char_p),
        ("product", c_char_p),
        ("bits", c_int32),
        ("in_features", c_int64),
        ("out_features", c_int64),
        ("group_size", c_int64),
        ("dtype", c_int),
        ("has_bias", c_bool),
        ("transposed", c_bool),
        ("bytes", c_int64),
        ("activation_bits", c_int32),
        ("codebook_version", c_int32),
        ("rotation_seed", c_int64),
        ("block", c_int64),
        ("eps", c_double),
        ("runtime_mode", c_char_p),
        ("block_rows", c_int64),
        ("stack", c_char_p),
        ("expert", c_int32),
        ("experts", c_int32),
        ("dense_dtype", c_int),
        ("reserved", c_uint64 * 4),
    ]


class qc_loaded_layer(Structure):
    _fields_ = [("info", qc_stored_layer), ("tensors", qc_argument * QC_MAX_INPUTS)]


LoadedLayer = POINTER(qc_loaded_layer)

# Each function's result, then its parameters.
FUNCTIONS: dict[str, list[type | None]] = {
    "qc_version": [c_char_p],
    "qc_status_name": [c_char_p, c_int],
    "qc_dtype_name": [c_char_p, c_int],
    "qc_free": [None, c_void_p],
    "qc_host_device": [Device],
    "qc_format_at": [POINTER(qc_format_info), c_size_t],
    "qc_op_at": [POINTER(qc_op_info), c_char_p, c_size_t],
    "qc_format_find": [c_int, c_char_p, POINTER(POINTER(qc_format_info)), Error],
    "qc_op_find": [c_int, c_char_p, c_char_p, POINTER(POINTER(qc_op_info)), Error],
    "qc_backend_open": [c_int, c_char_p, POINTER(Backend), Error],
    "qc_kernel_check": [c_int, POINTER(qc_kernel), Error],
    "qc_plan": [c_int, Call, Error],
    "qc_check_tables": [c_int, Call, Error],
    "qc_prepared_multiply": [c_int, *[c_void_p] * 6, Error],
    "qc_checkpoint_open": [c_int, c_char_p, Handle, Error],
    "qc_checkpoint_close": [None, c_void_p],
    "qc_checkpoint_layer_at": [POINTER(qc_stored_layer), c_void_p, c_size_t],
    "qc_checkpoint_load_layer": [c_int, c_void_p, c_size_t, LoadedLayer, Error],
    "qc_loaded_layer_call": [c_int, LoadedLayer, c_char_p, Call, Error],
    "qc_loaded_layer_free": [None, LoadedLayer],
    "qc_run": [c_int, Backend, Call, POINTER(qc_route), Error],
    "qc_free_outputs": [None, Call],
    "qc_prepare": [c_int, Backend, Device, Call, Handle, Error],
    "qc_prepared_plan": [c_int, c_void_p, Call, POINTER(c_size_t), POINTER(qc_route), Error],
    "qc_prepared_run": [c_int, c_void_p, Call, Error],
    "qc_prepared_free": [None, c_void_p],
    "qc_verify": [c_int, POINTER(qc_verify_options), Handle, Error],
    "qc_verify_serve": [c_int, Backend, Device, Error],
    "qc_report_passed": [c_bool, c_void_p],
    "qc_report_tally": [qc_tally, c_void_p],
    "qc_report_render": [c_void_p, c_void_p, c_int],
    "qc_report_free": [None, c_void_p],
    "qc_vectors_run": [c_int, POINTER(qc_vectors_options), Handle, Error],
    "qc_vectors_passed": [c_bool, c_void_p],
    "qc_vectors_tally": [qc_tally, c_void_p],
    "qc_vectors_render": [c_void_p, c_void_p, c_bool],
    "qc_vectors_free": [None, c_void_p],
    "qc_bench": [c_int, POINTER(qc_bench_options), Handle, Error],
    "qc_bench_verification": [c_void_p, c_void_p],
    "qc_bench_render": [c_void_p, c_void_p, c_bool],
    "qc_bench_free": [None, c_void_p],
}
