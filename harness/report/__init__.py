"""`report.json`, and the page and the summary that are drawn from it alone."""
