import pytest

from ampkit.inference.coherence import Coherence
from ampkit.inference.planning import select_plan
from ampkit.solvers.amp import AMP, EntryAMP
from ampkit.solvers.expectation_propagation import ExpectationPropagation
from ampkit.solvers.sampling import Sampler
from ampkit.solvers.vamp import VAMP
from ampkit.steps import StepTraits

SPARSE = StepTraits(is_separable=True, entry_precision=True)
NETWORK = StepTraits(signal_shape=(28, 28), is_network=True)
DENOISER = StepTraits(is_posterior=False, is_spatial=True)


class Facts:
    """An analysis in which every fact is false unless given."""

    def __init__(self, **facts):
        vars(self).update(facts)

    def __getattr__(self, name):
        return False


@pytest.mark.parametrize(
    ("traits", "facts", "solver", "fallback"),
    [
        (SPARSE, Facts(), VAMP, None),
        (SPARSE, Facts(is_iid=True), AMP, VAMP),
        (SPARSE, Facts(is_iid=True, has_channel=True, hides_phase=True), VAMP, AMP),
        (SPARSE, Facts(is_coupled=True), EntryAMP, None),
        (SPARSE, Facts(coherence=Coherence.STRONG), VAMP, None),
        (SPARSE, Facts(coherence=Coherence.STRONG, can_factorize=True), ExpectationPropagation, None),
        (SPARSE, Facts(coherence=Coherence.MILD, can_factorize=True), VAMP, ExpectationPropagation),
        (NETWORK, Facts(is_iid=True, is_small=True, can_sample=True), VAMP, AMP),
        (NETWORK, Facts(distorts_prior=True, can_sample=True), Sampler, None),
        (DENOISER, Facts(is_iid=True, is_mixing=True), AMP, VAMP),
    ],
)
def test_select_plan_returns_table_row(traits, facts, solver, fallback):
    assert select_plan(facts, traits)[:2] == (solver, fallback)
