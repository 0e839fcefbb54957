"""What the verifier reports. The names are those of Google's backend."""

import dataclasses
import enum


class Severity(enum.Enum):
    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class Phase(enum.Enum):
    CONTRACTS = "contracts"
    LOWERING = "lowering"
    FX_GRAPH = "fx_graph"
    AUTOGRAD = "autograd"


class FindingCategory(enum.Enum):
    USE_AFTER_DONATE = "use_after_donate"
    ALIASED_DONOR_INPUTS = "aliased_donor_inputs"
    DONATED_PARAMETER = "donated_parameter"
    # Never found here, since jax_op refuses a function with no results.
    ZERO_OUTPUT_SILENT_SKIP = "zero_output_silent_skip"
    PARTITION_SPEC_MISMATCH = "partition_spec_mismatch"
    FAKE_KERNEL_MISMATCH = "fake_kernel_mismatch"
    AUTOGRAD_PARITY_MISMATCH = "autograd_parity_mismatch"
    LOWERING_FAILURE = "lowering_failure"
    VERIFICATION_INCOMPLETE = "verification_incomplete"


@dataclasses.dataclass(frozen=True)
class VerificationFinding:
    category: FindingCategory
    severity: Severity
    phase: Phase | None
    message: str
    op_name: str | None = None
    source_location: str | None = None

    def format(self) -> str:
        parts = (self.source_location, self.severity.value, self.op_name, self.message)
        return f"{': '.join(filter(None, parts))} [{self.category.value}]"


@dataclasses.dataclass(frozen=True)
class VerificationReport:
    findings: tuple[VerificationFinding, ...] = ()
    checked_phases: tuple[Phase, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.findings_by_severity(Severity.ERROR)

    def findings_by_severity(self, severity: Severity) -> tuple[VerificationFinding, ...]:
        return tuple(each for each in self.findings if each.severity is severity)

    def findings_by_category(self, category: FindingCategory) -> tuple[VerificationFinding, ...]:
        return tuple(each for each in self.findings if each.category is category)

    def summary(self) -> str:
        phases = ", ".join(phase.value for phase in self.checked_phases)
        verdict = f"{'Passed' if self.passed else 'Failed'}, having checked: {phases}"
        return "\n".join([verdict, *map(VerificationFinding.format, self.findings)])

    __str__ = summary

    def raise_for_errors(self) -> None:
        if not self.passed:
            raise VerificationError(self)


class VerificationError(AssertionError):
    """Its one argument is the report."""

    @property
    def report(self) -> VerificationReport:
        report: VerificationReport = self.args[0]
        return report
