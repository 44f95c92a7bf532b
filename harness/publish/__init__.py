"""A static site of reports and their replications. docs/publishing.md describes it."""
