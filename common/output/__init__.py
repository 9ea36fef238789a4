"""The run store, and what people read: tables, verdicts and the report."""
