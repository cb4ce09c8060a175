<?xml version="1.0"?>
<!-- Two driven wheels, with a sliding caster before and behind them. It carries the camera, and so is never drawn. -->
<robot name="rover">
  <link name="base">
    <inertial>
      <origin xyz="0 0 0.16"/>
      <mass value="14"/>
      <inertia ixx="0.25" iyy="0.4" izz="0.5" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <origin xyz="0 0 0.2"/>
      <geometry><box size="0.6 0.38 0.24"/></geometry>
    </collision>
  </link>

  <link name="left_wheel_link">
    <inertial>
      <mass value="1"/>
      <inertia ixx="0.006" iyy="0.006" izz="0.006" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <geometry><sphere radius="0.12"/></geometry>
    </collision>
  </link>
  <joint name="left_wheel" type="continuous">
    <parent link="base"/>
    <child link="left_wheel_link"/>
    <origin xyz="0 0.22 0.12"/>
    <axis xyz="0 1 0"/>
  </joint>

  <link name="right_wheel_link">
    <inertial>
      <mass value="1"/>
      <inertia ixx="0.006" iyy="0.006" izz="0.006" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <geometry><sphere radius="0.12"/></geometry>
    </collision>
  </link>
  <joint name="right_wheel" type="continuous">
    <parent link="base"/>
    <child link="right_wheel_link"/>
    <origin xyz="0 -0.22 0.12"/>
    <axis xyz="0 1 0"/>
  </joint>

  <link name="front_caster_link">
    <inertial>
      <mass value="0.1"/>
      <inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <geometry><sphere radius="0.04"/></geometry>
    </collision>
  </link>
  <joint name="front_caster" type="fixed">
    <parent link="base"/>
    <child link="front_caster_link"/>
    <origin xyz="0.25 0 0.042"/>
  </joint>

  <link name="rear_caster_link">
    <inertial>
      <mass value="0.1"/>
      <inertia ixx="0.0001" iyy="0.0001" izz="0.0001" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <geometry><sphere radius="0.04"/></geometry>
    </collision>
  </link>
  <joint name="rear_caster" type="fixed">
    <parent link="base"/>
    <child link="rear_caster_link"/>
    <origin xyz="-0.25 0 0.042"/>
  </joint>
</robot>
