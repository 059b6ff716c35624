"""Where samples are kept: the database, bundles, and the measured results that come with the package."""
