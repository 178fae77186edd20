"""`raydebias evaluate`, for any model."""
