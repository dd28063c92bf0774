"""What AMP will do, predicted before anything is measured. Matrix entries have variance 1/N."""

from ampkit.theory.evolution import Evolution, coupled_state_evolution, state_evolution
from ampkit.theory.lasso_amp import lasso, lasso_risk
from ampkit.theory.low_rank import sparse_pca, sparse_pca_evolution, spiked_matrix
from ampkit.theory.minimax_risk import l1_threshold, minimax, minimax_transition
from ampkit.theory.planning import Plan, plan
from ampkit.theory.risk import mmse
from ampkit.theory.sweeps import PhaseDiagram, phase_diagram
from ampkit.theory.thresholds import bayes_optimal_error, bayes_threshold, free_energy, spinodal

__all__ = [
    "Evolution",
    "PhaseDiagram",
    "Plan",
    "bayes_optimal_error",
    "bayes_threshold",
    "coupled_state_evolution",
    "free_energy",
    "l1_threshold",
    "lasso",
    "lasso_risk",
    "minimax",
    "minimax_transition",
    "mmse",
    "phase_diagram",
    "plan",
    "sparse_pca",
    "sparse_pca_evolution",
    "spiked_matrix",
    "spinodal",
    "state_evolution",
]
