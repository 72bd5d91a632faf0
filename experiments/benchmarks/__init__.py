"""mgjax beside its peers, in one run, with every answer checked."""
