"""What every layer shares: the schema, specs, errors, durations, globs and subject ids."""
