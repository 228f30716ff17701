- id: rnnrewrite
  name: rnnrewrite check
  description: Fails if a model in the repository would not run on its targets.
  language: python
  entry: rnnrewrite check
  # A search passes over files that are no model, whereas a file that is named has to be one.
  pass_filenames: false
  args: [.]
  files: (?i)\.(h5|hdf5|keras|meta|model|pb|pbtxt)$
