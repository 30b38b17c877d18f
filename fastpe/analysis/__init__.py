"""Tools to see and check an encoding. Results are float64 NumPy arrays; plots need matplotlib."""

from ._identify import identify
from ._plots import plot_error, plot_similarity, plot_table, plot_waves
from ._shift import shift_matrix
from ._similarity import position_similarity

__all__ = [
    "identify",
    "plot_error",
    "plot_similarity",
    "plot_table",
    "plot_waves",
    "position_similarity",
    "shift_matrix",
]
