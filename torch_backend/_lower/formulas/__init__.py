"""What several rules share: type promotion, row statistics, windows and sampling positions."""
