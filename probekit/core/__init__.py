"""What every package uses: records, errors, settings, and reading users' files."""
