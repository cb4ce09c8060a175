<?xml version="1.0"?>
<!-- The ego. Its wheels are balls, which meet the road at one point however they are turned. -->
<robot name="car">
  <link name="body">
    <inertial>
      <origin xyz="0 0 0.5"/>
      <mass value="1400"/>
      <inertia ixx="550" iyy="2300" izz="2500" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <origin xyz="0 0 0.8885"/>
      <geometry><box size="4.358 1.815 1.377"/></geometry>
    </collision>
  </link>

  <link name="left_steering_link">
    <inertial>
      <mass value="10"/>
      <inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="left_steering" type="continuous">
    <parent link="body"/>
    <child link="left_steering_link"/>
    <origin xyz="1.335 0.77 0.32"/>
    <axis xyz="0 0 1"/>
  </joint>

  <link name="front_left_link">
    <inertial>
      <mass value="20"/>
      <inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <geometry><sphere radius="0.32"/></geometry>
    </collision>
  </link>
  <joint name="front_left" type="continuous">
    <parent link="left_steering_link"/>
    <child link="front_left_link"/>
    <origin xyz="0 0 0"/>
    <axis xyz="0 1 0"/>
  </joint>

  <link name="rear_left_link">
    <inertial>
      <mass value="30"/>
      <inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <geometry><sphere radius="0.32"/></geometry>
    </collision>
  </link>
  <joint name="rear_left" type="continuous">
    <parent link="body"/>
    <child link="rear_left_link"/>
    <origin xyz="-1.335 0.77 0.32"/>
    <axis xyz="0 1 0"/>
  </joint>

  <link name="right_steering_link">
    <inertial>
      <mass value="10"/>
      <inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>
    </inertial>
  </link>
  <joint name="right_steering" type="continuous">
    <parent link="body"/>
    <child link="right_steering_link"/>
    <origin xyz="1.335 -0.77 0.32"/>
    <axis xyz="0 0 1"/>
  </joint>

  <link name="front_right_link">
    <inertial>
      <mass value="20"/>
      <inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <geometry><sphere radius="0.32"/></geometry>
    </collision>
  </link>
  <joint name="front_right" type="continuous">
    <parent link="right_steering_link"/>
    <child link="front_right_link"/>
    <origin xyz="0 0 0"/>
    <axis xyz="0 1 0"/>
  </joint>

  <link name="rear_right_link">
    <inertial>
      <mass value="30"/>
      <inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/>
    </inertial>
    <collision>
      <geometry><sphere radius="0.32"/></geometry>
    </collision>
  </link>
  <joint name="rear_right" type="continuous">
    <parent link="body"/>
    <child link="rear_right_link"/>
    <origin xyz="-1.335 -0.77 0.32"/>
    <axis xyz="0 1 0"/>
  </joint>
</robot>
