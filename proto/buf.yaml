version: v2
lint:
  use:
    - STANDARD
breaking:
  use:
    - FILE
  except:
    # Release 0.1 had no go_package. A test of the generated Go code holds the present one.
    - FILE_SAME_GO_PACKAGE
