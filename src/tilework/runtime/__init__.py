"""From a graph to a plan, and running, measuring, checking and tuning it."""
