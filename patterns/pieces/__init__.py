"""Parts of particular patterns, and what their rules work out from a match. No rule is here."""
