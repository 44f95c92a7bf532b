# Publishes reports/ on GitHub Pages. In the repository's settings, set the source of Pages to "GitHub Actions".
# The site is kept in the branch `site`, so a report stays at its address after reports/ has moved on.
name: Pages

on:
  push:
    branches: [main]
    paths: ["reports/**"]
  workflow_dispatch:

concurrency: pages

jobs:
  publish:
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install .
      - id: pages
        uses: actions/configure-pages@v5
      - name: Add the reports to the site
        env:
          SITE_URL: ${{ steps.pages.outputs.base_url }}
        run: scripts/publish site "$SITE_URL"
      - uses: actions/upload-pages-artifact@v3
        with:
          path: site
      - id: deploy
        uses: actions/deploy-pages@v4
