"""What a paper gives besides performance: its sample size, Table 1 and a table of points."""
