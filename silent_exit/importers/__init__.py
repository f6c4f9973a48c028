"""Other trainers' logs: `read_tables` finds and parses them, and `extract_histories` selects a metric per run."""

from silent_exit.importers.histories import LogLayout, MetricHistory, extract_histories
from silent_exit.importers.sources import compute_fingerprint, read_tables
from silent_exit.importers.table import IncompleteLogError, LogTable

__all__ = [
    "IncompleteLogError",
    "LogLayout",
    "LogTable",
    "MetricHistory",
    "compute_fingerprint",
    "extract_histories",
    "read_tables",
]
