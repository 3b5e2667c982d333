"""Tools that drive the compiler: `explain`, `benchmark` and the doctor."""
