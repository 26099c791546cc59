"""Every limit by which a checkpoint or a server is judged. Imports no torch.

Checks read them as `thresholds.NAME`. tests/thresholds/ holds each from both sides, which
scripts/mutate_thresholds.py proves. docs/benchmarks.md gives the measurements.
Errors are relative, as the norm of a difference over the norm of the reference's value.
"""

# Noise that several checks allow for.
BF16_STEP = 2.0**-8
CAST_ERROR = 2.0**-6  # well above a cast from one 16-bit type to the other
QUANTIZED_ERROR = 0.25  # well above any scheme's rounding, NVFP4's included
TINY_NORM = 1e-4  # untrained values can be too small for float16

# A stage's own error, against that of the reference rounded to nearest (RTN).
RTN_ERROR_RATIO = 2.0  # this many times RTN's error is more than rounding
TRADED_ERROR_RATIO = 4.0  # the same, where a solver gave up the usual token for a huge one
TRADED_GAIN = 0.8  # it did if the error over all tokens is under this share of RTN's
HUGE_TOKEN = 10.0  # and a token's output is this many times the median one's
BLOCK_GAIN = 0.08  # an output this much too strong or weak has a wrong scale behind it
PART_GAIN = 0.1  # the same of a block's attention, MLP, scores or gate
EXPERT_GAIN = 0.12  # the same of one expert
GAIN_PER_RTN_ERROR = 0.25  # coarse rounding moves the gain too, so its limit grows with RTN's error

# Mean KL from the reference, in nats. The first three grade a loss, and call nothing broken.
TINY_KL = 0.01
SMALL_KL = 0.05  # under it, a reply that loops or is empty may come from a near tie
LARGE_KL = 0.15
COLLAPSE_KL = 2.0

# An embedder's mean cosine to the reference's vectors. The first three grade a loss.
HIGH_COSINE = 0.998  # 8 bits leave a small model a little less
GOOD_COSINE = 0.99
LOW_COSINE = 0.95  # paraphrases are about so alike, so ranks begin to change at large
COLLAPSE_COSINE = 0.5  # unrelated texts are no further apart in many models
LEAST_POOLED_INPUTS = 8  # fewer may get the same logit by the luck of 16 bits

# The choice of the next token.
CONFIDENT_TOKEN = 0.5  # a top probability from which the choice counts as confident
SURE_TOKEN = 0.9  # and as sure
FLIPPED_TOKEN = 0.1  # a sure token has flipped if the checkpoint gives it this little
FLIPPED_SHARE = 0.05  # of the sure tokens: more are worth a warning
COLLAPSE_AGREEMENT = 0.5  # of the confident tokens: a model that keeps fewer has collapsed
LEAST_COUNTED_TOKENS = 20  # a share of fewer says nothing

# Perplexity, where blind guessing gives the size of the vocabulary.
CHANCE_FACTOR = 2.0  # within this factor of that, a model is at chance; above it, worse
DEGENERATE_FACTOR = 10.0  # for an original: random weights come out at a few times that
OVERCONFIDENCE = 10.0  # times what its entropy implies: a sound model knows how wrong it is

# The reference is another model, such as a fine-tune, and the checkpoint is not damaged.
OTHER_MODEL_BLOCKS = 0.75  # this share of the blocks differs
OTHER_MODEL_PERPLEXITY = 1.5  # yet the perplexity is under this many times the reference's
SAME_EMBEDDING_ERROR = 2.0**-7  # of a row after a cast: fine-tuning moves it further
# Of each tensor of an adapter's base, this share is equal in bf16. Rounding twice changes fewer.
SAME_BASE_VALUES = 0.85

# Replies.
ZERO_RUN = 4  # so many of token 0 in a row are the "!!!!" of NaN logits
LOOP_TOKENS = 24  # a reply loops if so many at its end repeat
LOOP_PERIOD = 6  # with at most this period: a longer one may be a list
TIPPED_REPLIES = 2  # near ties may spoil so many of a trained model's
WOULD_STOP = 0.2  # the reference's probability of ending a finished reply, from which that counts
LOST_STOP = 0.02  # of that probability: with less, the checkpoint goes on

# Answers about an image, by their share of the probability that falls on the probe's choices.
CONFIDENT_ANSWER = 0.8
FLIPPED_ANSWER = 0.25
CHOICES_MASS = 0.2  # a model that would say none of the choices has no answer to flip
SERVED_CHOICE_MASS = 0.05  # a server's first token that is less likely is not its answer

# A weight against the reference's, row by row.
ALIKE_COSINE = 0.9  # of a row or column that is in its place: 4-bit rounding leaves about 0.99
UNLIKE_COSINE = 0.5  # of one that is something else
MOST_ROWS = 0.75  # what holds for this share of the rows holds for the weight
SMALL_ROW = 0.3  # of the median row's length: a shorter one may well round to nothing
DEAD_ROW = 0.01  # of the rows' root mean square: in an expert, even the median row may be dead
ROW_SCALE = 1.3  # a row this many times too long or too short has a wrong scale
CLOSE_ROW_ERROR = 0.2  # less than the error of a row that is ROW_SCALE off
LEAST_ROW_FACTOR = 0.25  # of the median row's: one that has all but vanished shows no smoothing
WEIGHT_SCALE_ERROR = 0.08  # a whole weight this far off in size is named as a block's fault
GROUP_ERROR = 0.1  # in the sizes of groups of 16: their scales are misplaced
GROUP_ERROR_SHARE = 0.5  # if it is this much of the error; of rounding's, about a sixteenth is
SMOOTHING_MISMATCH = 0.04  # between a weight's columns and the norm before it, at the median
MLP_SMOOTHING_MISMATCH = 0.15  # of down's columns and up's rows, which clipping also shortens
SMOOTHING_ROWS = 64  # it takes so many to tell a column's factor from its rounding
SIGN_AGREEMENT = 0.5  # mean product of the signs of one channel: unrelated ones stay far below
ROTATION_ERROR = 0.05  # a rotation stored in 16 bits is off by less than 1%
HADAMARD_ERROR = 2e-5  # of H^T H in fp32; one wrong sign in a matrix of 32768 gives 8e-5
ODD_ROW_FACTOR = 3.0  # a row that grew or shrank so much more than the others may be damaged

# Pairs of a head's channels that were turned for an fp8 cache. Angles are in radians.
LEAST_TURN = 0.05  # rounding leaves a tenth of that
LARGEST_TURN = 0.9  # an eighth of a circle is all that the cache can need: a lost sign is far more
TURNED_PAIRS = 0.25  # of a head's: `refine` turns nearly all

# A row that points elsewhere, which a solver may have meant. It is judged on real inputs.
TURNED_COSINE = 0.94  # 4-bit rounding seldom leaves less
TURNED_RATIO = 3.0  # times the median row's angle: a solver turns all the rows of some matrices
ROW_OUTPUT_ERROR = 0.2  # of its own output, or of the median row's if that is larger
ROW_OUTPUT_RATIO = 4.0  # and this many times the median row's error
MATRIX_OUTPUT_RATIO = 1.5  # times RTN's error, for a matrix that stands out from its like

# Factors that should undo each other. A drift is the logarithm of their product.
LEAST_CHANNELS = 16  # a median of fewer says nothing; so many in a row share a group's scale
PLAIN_COLUMNS = 0.98  # in a matrix that is not smoothed, this share have one factor
CLEAR_NOISE = 0.3  # a channel that is turned further has no factor worth the name
DRIFT_PER_NOISE = 2.0  # one channel may drift by WEIGHT_SCALE_ERROR, and this times its noise
CHANNEL_DRIFT = 0.15  # a run of channels may not drift so far
DRIFTING_SHARE = 0.1  # nor may this share of them
CHAIN_DRIFT = 0.18  # nor all alike: clipping shortens each of three matrices by a few percent
TILE_DRIFT = 0.2  # of 32 rows by 16 columns, beside their own factors: GPTQ has left 0.11
VECTOR_DRIFT = 0.15  # of a norm or a bias, where other blocks keep theirs

# A stored scale of inputs, keys or values, on the values that it meets.
RANGE_ERROR_RATIO = 1.6  # times the error under a scale that fits them
RANGE_ERROR = 0.04  # and this error, which is above fp8's

# An adapter that was never merged. `Spike` in weights/unmerged_adapter.py defines the measures.
SPIKE_SIZE = 1.4  # independent errors stay near 1
SPIKE_LEAST_SIDE = 32  # in a smaller matrix, nothing stands out
SPIKE_CANCELS = 0.7  # an effect below this is a solver's design
SPIKE_FITTED = 3.0  # and so is one above this
UNSOLVED_REST_EFFECT = 0.85  # a solver leaves less
LEAST_PLAIN_REST = 0.9  # between these two, plain rounding explains the rest
MOST_PLAIN_REST = 1.04
MERGE_ERROR = 0.0017  # of a weight that was rounded to bf16 after an adapter was added
LEAST_SMOOTHING = 0.25  # of the squared error: factors that move less were only fitted to it
TUNED_LAYERS = 3 / 8  # some tools tune only the last layers
TUNED_KL_RATIO = 2.0  # times RTN's KL: no solver loses so much

# The files.
LEAST_SCALE_RANGE = 2.0**-20  # the largest value that a global scale stands for lies between these
MOST_SCALE_RANGE = 2.0**30  # no trained layer is near either. scales.py's _ORDINARY follows
FUSED_SCALE_RATIO = 1.01  # between a fused matrix's global scales: within it, rounding costs more
UNQUANTIZED_NOTE = 0.25  # of the decoder's weights in 16 bits: a mix may mean that
UNQUANTIZED_WARNING = 0.5  # but hardly this
MOST_TEMPERATURE = 2.0  # beyond these three, a default makes replies incoherent
LEAST_REPETITION_PENALTY = 0.9
MOST_REPETITION_PENALTY = 2.0
SETTING_ERROR = 1e-4  # an image processor's number that was saved with fewer digits
SPARE_ROWS = 1024  # embeddings are padded beyond the tokenizer, but by no more than this
SPARE_ROWS_SHARE = 0.1  # or this
ROUND_ROWS = 8  # and to a multiple of this

# A server's logprobs. The gap is their mean absolute difference from ours, in nats, and the noise
# is the gap that quantizing opened.
GAP_RATIO = 2.0  # times the noise: two runs that round independently are about sqrt(2) apart
GAP_FLOOR = 0.05  # 16-bit arithmetic alone opens a gap
WINDOW_TOKENS = 128  # a fault in one text, or late in a long one, is lost in a mean over more
WINDOW_GAP_RATIO = 2.5  # a window's mean varies more
WINDOW_GAP_FLOOR = 0.1
# A server's vectors. Their gap is one less their cosine to ours, and so a square of the error.
VECTOR_GAP_RATIO = 4.0  # times the gap that quantizing opened: independent rounding doubles it
VECTOR_GAP_FLOOR = 0.005  # 16-bit arithmetic alone opens a gap
LEAST_SERVED_TOKENS = 24  # a mean over fewer says nothing
LOSS_FLOOR = 0.02  # a server's logprobs may be lower than ours by this, beyond the KL
LOSS_STANDARD_ERRORS = 4.0  # and by so many of these
NOISE_IN_8_BITS = 0.2  # assumed without a reference: a 135M model's, as larger ones have less
NOISE_IN_4_BITS = 0.5
OTHER_MODEL_GAP = 0.5  # so far apart, it serves another model
OTHER_MODEL_LOSS = 0.1  # if no more than this share of the gap is loss
SKILLED_LOGPROB = -4.5  # and the checkpoint predicts text, as no damaged or random one does
ORIGINAL_GAP = 0.25  # of the noise: a server so close to the reference serves that
HIT_RATIO = 4.0  # a sound model does not expect to be right this many times as often as it is
HIT_FLOOR = 0.1

# The self-test of kernels, relative to the size of a typical output.
KERNEL_ERROR = 0.02  # far above fp32's sums, and below a wrong rounding of inputs or a lost column
FAST_FP8_KERNEL_ERROR = 0.15  # the platform's may keep only about 14 bits of a running sum
RESULT_STEPS = 1.5  # of its type: it may round the sums, the scaled sums, and with the bias

# A job against its baseline.
MAX_PERPLEXITY_RISE = 1.5  # times the baseline's, unless a recipe says otherwise
KL_STANDARD_ERRORS = 2.0  # paired by sample: a smaller rise is chance
OTHER_WEIGHTS_KL_RISE = 0.5  # other weights round otherwise on all samples at once, so allow this
NEGLIGIBLE_KL_RISE = 0.001  # or this, in nats

# Accuracy.

# Of the interval around a change of accuracy: the usual level, so that readers need not ask.
ACCURACY_CONFIDENCE = 0.95
TELLING_DROP = 0.01  # rows are too few while a fall of one point is neither shown nor ruled out
