"""`torch.tpu.pallas.verifier`: checks kernels, and the programs that call them, with no TPU."""

from torch_tpu._pallas.findings import (
    FindingCategory,
    Phase,
    Severity,
    VerificationError,
    VerificationFinding,
    VerificationReport,
)
from torch_tpu._pallas.verifier import VerificationMode, VerificationOptions, verify

__all__ = [
    "FindingCategory",
    "Phase",
    "Severity",
    "VerificationError",
    "VerificationFinding",
    "VerificationMode",
    "VerificationOptions",
    "VerificationReport",
    "verify",
]
