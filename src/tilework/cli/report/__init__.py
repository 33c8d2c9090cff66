"""`tilework report`: a self-test and a benchmark, written up as one page."""
