"""From measurements to PASS, FAIL or NO VERDICT."""
