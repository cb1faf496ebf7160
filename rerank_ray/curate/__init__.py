"""Turn raw sources into a filtered, deduplicated dataset without leakage between its splits."""
