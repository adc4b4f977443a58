"""What the unpenalised regressions share: their terms, their troubles and their table."""
