{
  global: Gradwire*;
  local: *;
};
