"""SAEBench's metrics, each with an interval."""
