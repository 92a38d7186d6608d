"""Policy learning in JAX: from observational data to the exactly optimal shallow decision tree."""

from jaxpolicy.cate.shrinkage import shrink_effects
from jaxpolicy.core.status import Status
from jaxpolicy.core.training import Training
from jaxpolicy.crossfit.engine import apply_scores, cross_fit
from jaxpolicy.crossfit.estimand import Assessment, Estimand, Score
from jaxpolicy.crossfit.folds import Folds
from jaxpolicy.crossfit.nuisances import NuisanceModels
from jaxpolicy.crossfit.sample import Sample
from jaxpolicy.crossfit.scores import Scores
from jaxpolicy.deploy.policy import Policy, load_policy
from jaxpolicy.estimands.actions import Actions
from jaxpolicy.estimands.formulas import compute_aipw, compute_dose_score
from jaxpolicy.estimands.instrument import Instrument
from jaxpolicy.estimands.levels import Levels
from jaxpolicy.estimands.nudge import Nudge
from jaxpolicy.estimands.payoff import with_payoff
from jaxpolicy.estimands.shift import Shift
from jaxpolicy.estimands.wrappers import action_scores, dose_scores, instrument_scores
from jaxpolicy.inference.complexity import hamming_entropy, regret_scale, vc_bound
from jaxpolicy.inference.diagnostics import Diagnostics, diagnose
from jaxpolicy.inference.effects import (
    average_effect,
    average_effects,
    estimate_mean_outcome,
    policy_value,
)
from jaxpolicy.inference.estimate import Estimate, JointEstimate
from jaxpolicy.inference.honest import HonestValue, honest_value
from jaxpolicy.inference.uniform import UniformBound, rademacher_complexity, uniform_bound
from jaxpolicy.learning.fit import PolicyFit, fit_policy
from jaxpolicy.nuisance.density import SeriesDensity
from jaxpolicy.nuisance.outcome import SeriesOutcome
from jaxpolicy.nuisance.paper import HermiteOutcome, LindseyDensity, paper_recipe
from jaxpolicy.nuisance.protocols import Model, Traits
from jaxpolicy.nuisance.riesz import Balanced, FromDensity
from jaxpolicy.nuisance.series_weights import MinimaxWeights, RieszRegression
from jaxpolicy.nuisance.stacked import Stacked
from jaxpolicy.nuisance.trained import TrainedDensity, TrainedOutcome, TrainedRiesz
from jaxpolicy.regression.paths import ElasticNet
from jaxpolicy.report.learn import learn_policy
from jaxpolicy.report.report import Report
from jaxpolicy.simulation import designs
from jaxpolicy.simulation.runner import monte_carlo
from jaxpolicy.simulation.summary import Summary, summarize
from jaxpolicy.trees.features import Features, rank_features
from jaxpolicy.trees.fit import fit_tree
from jaxpolicy.trees.soft import SoftPolicy, train_policy
from jaxpolicy.trees.soft_tree import SoftTree
from jaxpolicy.trees.tree import Tree

__all__ = [
    "Actions",
    "Assessment",
    "Balanced",
    "Diagnostics",
    "ElasticNet",
    "Estimand",
    "Estimate",
    "Features",
    "Folds",
    "FromDensity",
    "HermiteOutcome",
    "HonestValue",
    "Instrument",
    "JointEstimate",
    "Levels",
    "LindseyDensity",
    "MinimaxWeights",
    "Model",
    "Nudge",
    "NuisanceModels",
    "Policy",
    "PolicyFit",
    "Report",
    "RieszRegression",
    "Sample",
    "Score",
    "Scores",
    "SeriesDensity",
    "SeriesOutcome",
    "Shift",
    "SoftPolicy",
    "SoftTree",
    "Stacked",
    "Status",
    "Summary",
    "TrainedDensity",
    "TrainedOutcome",
    "TrainedRiesz",
    "Training",
    "Traits",
    "Tree",
    "UniformBound",
    "action_scores",
    "apply_scores",
    "average_effect",
    "average_effects",
    "compute_aipw",
    "compute_dose_score",
    "cross_fit",
    "designs",
    "diagnose",
    "dose_scores",
    "estimate_mean_outcome",
    "fit_policy",
    "fit_tree",
    "hamming_entropy",
    "honest_value",
    "instrument_scores",
    "learn_policy",
    "load_policy",
    "monte_carlo",
    "paper_recipe",
    "policy_value",
    "rademacher_complexity",
    "rank_features",
    "regret_scale",
    "shrink_effects",
    "summarize",
    "train_policy",
    "uniform_bound",
    "vc_bound",
    "with_payoff",
]
