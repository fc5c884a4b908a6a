"""Works out why an engine crashed, and reports it."""
