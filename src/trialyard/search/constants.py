"""Every constant of the search's model and of its decisions.

Costs are in trainings: one is the cost of a typical trial that runs to its end. Scores are in the
units of the warped targets, whose deviation is about 1. Features span 0 to 1. Judge a change by
`benchmarks.regret` and `benchmarks.without_curves`.
"""

from typing import NamedTuple


class Prior(NamedTuple):
    """A log-normal prior on a hyperparameter of the kernel."""

    median: float
    deviation: float  # of the logarithm


class ModelSettings(NamedTuple):
    """The priors, the warping, the weight of costs and the pace of fits. See `gaussian_process`."""

    relevance: Prior  # of each parameter: one over its squared length scale
    signal: Prior  # the variance of the Matérn term
    slope: Prior  # the variance of the linear term
    residual: Prior  # the variance of what is peculiar to a trial and its near neighbours
    noise: Prior  # the variance of one report
    rank_weight: float  # in the better half of the scores: of the rank, against the distance
    worse_scale: float  # of the worse half, whose differences matter less
    scale: float  # of all targets
    cost_exponent: float  # a point's expected improvement is divided by this power of its cost
    refit_growth: float  # the share of new observations after which the hyperparameters move
    steps: int  # of Rprop in each fit
    most_observations: int  # a fit's time grows with their cube


WITH_CURVES = ModelSettings(
    relevance=Prior(2, 2.5),
    signal=Prior(1, 1),
    slope=Prior(0.1, 1),
    residual=Prior(1, 1),
    noise=Prior(0.015, 1),
    rank_weight=0.5,
    worse_scale=0.4,
    scale=1.3,
    cost_exponent=0.25,
    refit_growth=0.15,
    steps=2,
    most_observations=160,
)
WITHOUT_CURVES = ModelSettings(
    relevance=Prior(4, 1.5),
    signal=Prior(1, 1),
    slope=Prior(1, 1),
    residual=Prior(0.01, 1.5),
    noise=Prior(0.003, 2.5),
    rank_weight=0,
    worse_scale=1,
    scale=1,
    cost_exponent=0.5,
    refit_growth=0.04,
    steps=2,
    most_observations=128,
)

PRIOR_BOUND = 2.5  # deviations; near twins among the trials would drive a hyperparameter further

# The kernel over progress.
SIGNAL_MEMORY = Prior(1, 0.35)  # the length scale in time of the Matérn and linear terms
RESIDUAL_MEMORY = Prior(0.8, 0.35)  # the same of the residual
TIME_WARP = Prior(1, 0.25)  # e to the power of the Box-Cox transform that turns progress into time
SPREAD = Prior(2.2, 0.15)  # how many times further apart scores lie at the end than at the start
MEAN_CURVE, MEAN_SLOPE, MEAN_PIVOT = 0.3, 4, 0.3  # the curve that all trials share
RESIDUAL_LENGTH = 0.35  # the distance over which trials share their residual
RESIDUAL_OWN = 0.2  # the share of it that no other trial has, as from a random seed
LEVELS = 32  # progress is rounded to this many levels, evenly spaced in its logarithm

# What a fit keeps of more than `most_observations`, after the open trials. The rest is random.
BEST_SHARE = 0.45
EARLIER_SHARE = 0.3  # added from a warm start

# Where trials are judged, as shares of their length. A later stop would save little.
RUNGS = (0.02, 0.04, 0.06, 0.1, 0.16, 0.26, 0.42, 0.68)
LAST_STOP = 0.7

# The choice of points.
STARTUP_TRIALS = 5  # are spread over the space before the model is asked
WARM_START_BEST = 2  # points of a warm start run again
NEIGHBOURS = 64  # are drawn near the best points in each round of the local search
STEP_SIZES = ((0.04, 0.15, 0.3), (0.01, 0.04, 0.15), (0.002, 0.01, 0.04))  # in each round
SHORTLIST = 16  # of the best by expected improvement, at most, are weighed by their first steps
CHEAP = 0.2  # below this cost of trying a point, the search spreads out and refines less
# With curves, a point keeps its distance from tried ones, as a share of a random point's distance.
CHEAP_SPACING, DEAR_SPACING = 0.8, 0.7
REFINING_START, REFINING_PERIOD = 20, 3  # from then on, every third dear point keeps none
SPACED_RESULTS = 8  # beyond this many finished trials the distance shrinks, so the best is refined
COST_RIDGE = 0.2  # the penalty in the regression of costs
SHORTEST_SECONDS = 1  # the times of quicker trials are mostly noise
MARGIN = 2  # after a range is narrowed, trials up to this many widths beyond it still count

# Several goals.
DIRECTION_SAMPLES = 256  # each a direction from the reference point, and a draw from the models
REFERENCE_MARGIN = 0.3  # beyond the front's worst values, as a share of its extent
EXPLORATION = 0.5  # times the models' deviation; all of it would draw trials to the corners

# The choice of the trial that runs.
TAIL = 0.625  # gives the heavy-tailed knowledge gradient about the slope of a Gaussian one at 0
# A trial is a contender while it trails by fewer deviations than this. One that cannot be paused
# gets more, since it has no second chance when the model has learnt better.
CONTENDER, CONTENDER_WITHOUT_PAUSE = 1.3, 2.0
SURPRISE = 0.3  # a deviation that no data removes from that test, at the first rung
LONE_REPORT = 0.15  # before this share of its length, one report shows too little to lose by
HORIZON = 10  # trainings that a search without a time limit plans to spread over its trials
SCARCE = 0.1  # with more than this to spend on each trial that is left, no contender is stopped
PATIENCE = 0.3  # a trial that cannot pause goes on while it gains this share of the best option
FINISH_PERIOD = 1.5  # trainings after the last result, the leader runs to its end
TIME_MARGIN = 1.1  # times the leader's remaining seconds are kept free for it
MOST_PAUSED = 8
