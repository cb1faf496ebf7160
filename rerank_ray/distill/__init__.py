"""Build training lists from collections: each query's candidates, ranked by a teacher."""
