# The plugin that the build runs to learn which functions a start needs.
- insert:
    - id: sample
      name: 'sample'
      config:
        imports: []
