"""The coefficients that every backend uses: of polynomials, and of dropout's generator."""

import math

# These give sin(2 pi r) / r in powers of r**2, for |r| <= 1/4. The float32 terms were fitted one at
# a time to make up for each other's rounding: the error is 1.3e-7, and r = 1/4 gives exactly 1.
SINE = {
    "float32": (
        6.283185005187988,
        -41.34164047241211,
        81.60052490234375,
        -76.54312133789062,
        39.503334045410156,
    ),
    "float64": (
        6.283185307179586,
        -41.341702240399755,
        81.60524927607362,
        -76.70585975282492,
        42.058693925428685,
        -15.0946416761179,
        3.8199280942271643,
        -0.7177337921413454,
        0.10089695501646812,
    ),
}
# These give cos(2 pi r) in float32, in the same powers and over the same range. The error is
# 1.9e-7, and r = 0 and r = 1/4 give exactly 1 and 0.
COSINE = (1.0, -19.739179611206055, 64.93489837646484, -85.24356079101562, 56.24346923828125)
# These give 2**r in powers of r, for |r| <= 1/2. The float32 terms were fitted as the sine's were,
# and their relative error is 1.6e-7. The float64 terms are Taylor's.
POWER_OF_TWO = {
    "float32": (
        1.0,
        0.6931470036506653,
        0.24022246897220612,
        0.0555071085691452,
        0.009671291336417198,
        0.0013269521296024323,
    ),
    "float64": tuple(math.log(2) ** k / math.factorial(k) for k in range(14)),
}

# These define the generator Philox4x32-10. The increments go into the key after each round.
PHILOX_ROUNDS = 10
PHILOX_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
PHILOX_INCREMENTS = 0x9E3779B9, 0xBB67AE85
