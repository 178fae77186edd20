AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket, network, firewall and roles that cluster/aws.yaml uses. Name the stack as its cluster_name

Parameters:
  Bucket: {Type: String, Description: The name of a new bucket for results}
  SshFrom: {Type: String, Description: "The addresses that may use SSH, such as 203.0.113.7/32"}

Resources:
  Results:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketName: {Ref: Bucket}
      LifecycleConfiguration:  # A spot node that goes in mid-upload leaves parts, which are billed and not listed.
        Rules: [{Status: Enabled, AbortIncompleteMultipartUpload: {DaysAfterInitiation: 1}}]

  Network:
    Type: AWS::EC2::VPC
    Properties: {CidrBlock: 10.0.0.0/16, EnableDnsHostnames: true}
  Gateway:
    Type: AWS::EC2::InternetGateway
  Attachment:
    Type: AWS::EC2::VPCGatewayAttachment
    Properties: {VpcId: {Ref: Network}, InternetGatewayId: {Ref: Gateway}}
  Routes:
    Type: AWS::EC2::RouteTable
    Properties: {VpcId: {Ref: Network}}
  Outbound:
    Type: AWS::EC2::Route
    DependsOn: Attachment
    Properties: {RouteTableId: {Ref: Routes}, DestinationCidrBlock: 0.0.0.0/0, GatewayId: {Ref: Gateway}}
  SubnetA:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: {Ref: Network}
      CidrBlock: 10.0.0.0/20
      AvailabilityZone: {"Fn::Select": [0, {"Fn::GetAZs": ""}]}
      MapPublicIpOnLaunch: true
  SubnetARoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: {Ref: SubnetA}, RouteTableId: {Ref: Routes}}
  SubnetB:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: {Ref: Network}
      CidrBlock: 10.0.16.0/20
      AvailabilityZone: {"Fn::Select": [1, {"Fn::GetAZs": ""}]}
      MapPublicIpOnLaunch: true
  SubnetBRoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: {Ref: SubnetB}, RouteTableId: {Ref: Routes}}
  SubnetC:
    Type: AWS::EC2::Subnet
    Properties:
      VpcId: {Ref: Network}
      CidrBlock: 10.0.32.0/20
      AvailabilityZone: {"Fn::Select": [2, {"Fn::GetAZs": ""}]}
      MapPublicIpOnLaunch: true
  SubnetCRoutes:
    Type: AWS::EC2::SubnetRouteTableAssociation
    Properties: {SubnetId: {Ref: SubnetC}, RouteTableId: {Ref: Routes}}

  Firewall:
    Type: AWS::EC2::SecurityGroup
    Properties:
      VpcId: {Ref: Network}
      GroupDescription: SSH from the user, and all traffic between nodes
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {"Fn::GetAtt": [Firewall, GroupId]}
      SourceSecurityGroupId: {"Fn::GetAtt": [Firewall, GroupId]}
      IpProtocol: "-1"

  ResultsAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      ManagedPolicyName: {"Fn::Sub": "${AWS::StackName}-results"}
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: {"Fn::Sub": "${AWS::StackName}-worker"}
      ManagedPolicyArns: [{Ref: ResultsAccess}]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: {"Fn::Sub": "${AWS::StackName}-worker"}, Roles: [{Ref: WorkerRole}]}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: {"Fn::Sub": "${AWS::StackName}-head"}
      ManagedPolicyArns: [{Ref: ResultsAccess}]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action:
                  - ec2:RunInstances
                  - ec2:DescribeInstances
                  - ec2:DescribeInstanceTypes
                  - ec2:DescribeImages
                  - ec2:DescribeKeyPairs
                  - ec2:DescribeSecurityGroups
                  - ec2:DescribeSubnets
                Resource: "*"
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: "arn:aws:ec2:*:*:instance/*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": {Ref: "AWS::StackName"}}}
              - Effect: Allow
                Action: iam:PassRole
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
              - Effect: Allow  # An account's first spot instance needs this role.
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
              - Effect: Allow
                Action: ssm:GetParameters
                Resource: "arn:aws:ssm:*::parameter/aws/service/deeplearning/*"
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: {"Fn::Sub": "${AWS::StackName}-head"}, Roles: [{Ref: HeadRole}]}

Outputs:  # For the top of cluster/aws.yaml.
  SecurityGroup:
    Value: {"Fn::GetAtt": [Firewall, GroupId]}
  Subnets:
    Value: {"Fn::Join": [", ", [{Ref: SubnetA}, {Ref: SubnetB}, {Ref: SubnetC}]]}
