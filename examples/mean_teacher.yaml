model:
  strategy:
    class_path: mean_teacher.MeanTeacher
    init_args:
      momentum: 0.95
