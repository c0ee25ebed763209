"""Every constant of the default rule. ``docs/update.md`` explains the rule.

The rest are settings, in ``_recipe.py``, or weigh one computation's cost against another's, in
``_curvature/cost.py``. ``python -m benchmarks.score NAME=VALUE`` measures what a change is worth.
"""

# Fitted: the size of a step.
#: How many times the rate a step moves the outputs of a table, attention, or a recurrent layer.
REACH = 32.0
#: In multiples of that. Nothing amplifies what a head changes, so no gate reaches further.
DENSE_REACH = 2.0
HEAD_REACH = 4.0
#: The gradient of fewer rows is noisier, and gets smaller steps.
ENOUGH_ROWS = 16384
TRUST_POWER = 0.375
#: A block whose changes later layers amplify by more than this gets shorter steps.
MOST_AMPLIFIED = 2.0
#: Added to each input's mean square. Without it, a model that shrinks a layer's inputs to escape
#: the noise of its steps would only get larger steps.
LEAST_SQUARE = 0.3

# Fitted: momentum, normalization and decay.
#: A running mean, of squares or of weights, remembers one in so many of the steps so far.
FORGETTING = 6.0
#: Noise gives gradient and momentum a cosine near -0.1, and overshooting one near -0.7.
OVERSHOOT = 0.35
#: The momentum's memory follows that cosine over so many steps, and grows so much at most.
PATIENCE = 20.0
#: Added to a row's running square, as a part of the usual one.
ROW_DAMPING = 0.05
#: Weights decay by this times the square of the step, as fast as a random walk would grow them.
DECAY = 10000.0
#: The RMS of first values that a table's idle rows keep at most. It is enough to outweigh the noise
#: of their steps. More would keep the noise of a new table, whose RMS is 1.
ANCHOR_SIZE = 0.4
#: The part of the weights' mean step that is added to each step.
LOOKAHEAD = 0.4

# Fitted: the factors.
#: The root of an eigenvalue ``λ`` is that of ``λ (1 + λ / KNEE)``.
KNEE = 2.5
#: A new model's inputs start with this much more damping, which is gone after so many rows.
EARLY_DAMPING = 0.2
EARLY_ROWS = 2**20
#: Inputs that lie within this ratio are alike, and stay as they are.
INPUT_BAND = 3.0

#: The rows that a block is taken to have if its factors come from its gradient.
ASSUMED_ROWS = 1024

# Not fitted.
#: The default ``lr``. A lower one anneals less.
BASE_RATE = 0.01
#: Adam's ``1 / (1 - β₂)``: the most steps that anything is remembered, or waited for.
HORIZON = 1000.0
#: Adam's epsilon, as a part of the usual gradient.
ADAM_EPSILON = 1e-6
#: The part of its usual size at which a gradient, a momentum or a step counts as nothing.
NEGLIGIBLE = 1e-4
#: An input row this many times as long as the median one is an outlier.
OUTLIER = 20.0
#: A still smaller input may be rounding error.
MOST_INPUT_SCALE = 100.0
#: An ``A`` that averages fewer rows for each input is damped more.
ROWS_PER_INPUT = 2.0
