"""Products, convolutions and attention as views, so that they are generated and fused like any other op."""
