"""Find out why the tests of a record failed, by running them again in other ways."""
